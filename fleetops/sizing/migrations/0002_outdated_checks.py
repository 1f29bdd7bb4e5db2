from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sizing", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="check",
            name="outdated",
            field=models.BooleanField(
                default=False, help_text="Its traffic has changed since, so it is checked again."
            ),
        ),
    ]
