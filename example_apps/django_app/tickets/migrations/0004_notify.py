from django.db import migrations

# Triggers also see bulk updates and other programs, which Django's signals would miss.
NOTIFY = """
    CREATE FUNCTION tickets_notify() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN NOTIFY cinema_seats; RETURN NULL; END';
    CREATE TRIGGER notify AFTER INSERT OR UPDATE OR DELETE ON tickets_ticket
        FOR EACH ROW EXECUTE FUNCTION tickets_notify();
    CREATE TRIGGER notify AFTER INSERT OR UPDATE OR DELETE ON tickets_screening
        FOR EACH ROW EXECUTE FUNCTION tickets_notify()
"""


class Migration(migrations.Migration):
    dependencies = (("tickets", "0003_seat_limits"),)
    operations = (migrations.RunSQL([NOTIFY], "DROP FUNCTION tickets_notify CASCADE"),)
