from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("record", "0003_unclear_outcomes_are_routine"),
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
                    ("cancels", "Cancels"),
                ],
                max_length=16,
            ),
        ),
    ]
