"""`read_toml` is in `dropac.studies.study`."""

from dropac.studies.study import read_toml as read_toml
