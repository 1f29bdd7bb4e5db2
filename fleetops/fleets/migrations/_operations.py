"""Operations that several migrations use."""

from typing import Any

from django.db import migrations


class AddColumn(migrations.AddField):
    """Adds a field with a constant default. On SQLite, AddField would copy the whole table to do so."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if schema_editor.connection.vendor != "sqlite":
            super().database_forwards(app_label, schema_editor, from_state, to_state)
            return
        model = to_state.apps.get_model(app_label, self.model_name)
        field, quoted = model._meta.get_field(self.name), schema_editor.quote_name
        column = field.db_parameters(schema_editor.connection)
        default = schema_editor.quote_value(field.get_default())
        check = f" CHECK ({column['check']})" if column["check"] else ""
        schema_editor.execute(
            f"ALTER TABLE {quoted(model._meta.db_table)} "
            f"ADD COLUMN {quoted(field.column)} {column['type']} NOT NULL DEFAULT {default}{check}"
        )
