from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("record", "0001_initial"),
    ]

    operations = [
        migrations.AlterField(
            model_name="link",
            name="relation",
            field=models.CharField(
                choices=[
                    ("replaces", "Replaces"),
                    ("cites", "Cites"),
                    ("corrects", "Corrects"),
                    ("checks", "Checks"),
                    ("replies_to", "Replies To"),
                    ("redacts", "Redacts"),
                    ("releases", "Releases"),
                    ("supersedes", "Supersedes"),
                ],
                max_length=16,
            ),
        ),
    ]
