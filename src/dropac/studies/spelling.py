from dropac.studies.study import read_toml as read_toml
