"""`make dashboards`: write the DASHBOARD of each boards/NAME.py to dashboards/NAME.json."""

import runpy
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

GRAFANA_DIRECTORY = Path(__file__).parent


def main(output_directory: Path) -> None:
    for source in sorted((GRAFANA_DIRECTORY / "boards").glob("*.py")):
        dashboard = runpy.run_path(str(source))["DASHBOARD"].build()
        text = JSONEncoder(sort_keys=True, indent=1).encode(dashboard)
        (output_directory / f"{source.stem}.json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else GRAFANA_DIRECTORY / "dashboards")
