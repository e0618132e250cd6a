"""The output directory of a study: one JSON file for each finished run, and the report."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedids_base.errors import FedidsError
from fedids_base.files import check_output_paths, write_atomically
from fedids_study.metrics import TrialResult

FORMAT_VERSION = 1
_EXPORT_PATTERNS = ("tables/*.csv", "tables/*.tex", "figures/*.png", "figures/*.svg")


@dataclass(frozen=True)
class ResultStore:
    directory: Path

    @property
    def report_path(self) -> Path:
        return self.directory / "report.html"

    def check_overwrite(self, keys: Collection[str], *, overwrite: bool) -> None:
        """Require `overwrite` to replace a report that has runs outside `keys`."""
        previous = self._read_json("study.json")
        if previous and not overwrite and (missing := set(previous["runs"]) - set(keys)):
            raise FedidsError(
                f"{self.report_path} has {len(missing)} runs with other data, filters or settings",
                "choose another --out or pass --overwrite.",
            )
        outputs = (self.report_path, self.directory / "study.json", *self._list_exports())
        check_output_paths(*outputs, overwrite=overwrite or bool(previous))

    def load_result(self, key: str) -> TrialResult | None:
        return self._read_json(f"runs/{key}.json")

    def save_result(self, key: str, result: TrialResult) -> None:
        content = json.dumps({"format": FORMAT_VERSION} | result)
        write_atomically(self.directory / f"runs/{key}.json", content)

    def save_report(self, metadata: Mapping[str, Any], files: Mapping[str, bytes | str]) -> None:
        """Write `metadata` and `files`, and delete the previous report's other exports."""
        stale = set((self._read_json("study.json") or {}).get("files", ())) - files.keys()
        for path in self._list_exports():
            if path.relative_to(self.directory).as_posix() in stale:
                path.unlink()
        manifest = {"format": FORMAT_VERSION, **metadata, "files": list(files)}
        for name, content in {"study.json": json.dumps(manifest, indent=2), **files}.items():
            write_atomically(self.directory / name, content)

    def _list_exports(self) -> list[Path]:
        return [path for pattern in _EXPORT_PATTERNS for path in self.directory.glob(pattern)]

    def _read_json(self, name: str) -> dict[str, Any] | None:
        """Return None if the file is missing, corrupt or of another version, so it is remade."""
        try:
            data = json.loads((self.directory / name).read_bytes())
        except FileNotFoundError, NotADirectoryError, ValueError:
            return None
        return data if isinstance(data, dict) and data.get("format") == FORMAT_VERSION else None
