#!/usr/bin/env python3
from fleetops.cli.main import main

if __name__ == "__main__":
    main()
