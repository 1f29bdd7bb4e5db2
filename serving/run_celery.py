"""Runs Celery's own command, with a quicker start: `python -m serving.run_celery`."""

import os

from serving.system import logs, startup

if __name__ == "__main__":
    startup.reduce_gc()
    # Celery prints warnings before it has set up logging.
    logs.configure()
    # Django's checks would import every view.
    os.environ["CELERY_SKIP_CHECKS"] = "1"

    from celery.__main__ import main

    main()
