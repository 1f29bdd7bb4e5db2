"""Raw metrics, behind grants."""
