from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("sizing", "0006_one_traffic_table")]

    operations = [
        migrations.RenameModel("Consultation", "AdviceRun"),
        migrations.RenameModel("Check", "CheckedDecision"),
        migrations.AlterField(
            model_name="advicerun",
            name="fleet",
            field=models.ForeignKey(on_delete=models.PROTECT, related_name="advice_runs", to="fleets.fleet"),
        ),
    ]
