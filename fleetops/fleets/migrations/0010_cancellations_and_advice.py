import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0009_fill_in_failures"),
        ("record", "0004_cancels"),
    ]

    operations = [
        migrations.AddField(
            model_name="decision",
            name="advice",
            field=models.CharField(
                blank=True, help_text="The advice that made its prediction.", max_length=16
            ),
        ),
        migrations.AddField(
            model_name="decision",
            name="cancelled_by",
            field=models.ForeignKey(
                blank=True,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="record.entry",
            ),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=models.Index(
                condition=models.Q(("ends_at__isnull", False)),
                fields=["fleet", "ends_at"],
                name="decision_by_end",
            ),
        ),
    ]
