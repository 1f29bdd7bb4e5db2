from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("access", "0004_removed_users")]

    # Only Python names change: the table stays as it is.
    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterModelTable("Restraint", "access_restraint"),
                migrations.RenameModel("Restraint", "KeyThrottle"),
                migrations.AlterField(
                    "KeyThrottle",
                    "key",
                    models.ForeignKey(on_delete=models.CASCADE, related_name="throttles", to="access.apikey"),
                ),
            ]
        )
    ]
