"""The whole loop, shown on a throwaway site."""
