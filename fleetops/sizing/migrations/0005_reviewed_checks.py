from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sizing", "0004_list_stored_traffic"),
    ]

    operations = [
        migrations.AddField(
            model_name="check",
            name="ended_at",
            field=models.DateTimeField(
                help_text="The end of the time that was checked, if known.", null=True
            ),
        ),
        # The checks that exist are reviewed once, and later ones need not be.
        migrations.AddField(
            model_name="check",
            name="reviewed",
            field=models.BooleanField(
                default=False,
                help_text="Unset while an outcome that lacks `target_kept` has yet to be judged again.",
            ),
        ),
        migrations.AlterField(
            model_name="check",
            name="reviewed",
            field=models.BooleanField(
                default=True,
                help_text="Unset while an outcome that lacks `target_kept` has yet to be judged again.",
            ),
        ),
    ]
