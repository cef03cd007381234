import os

from dropac.learner import devices


def test_the_compilation_cache_keeps_its_newest_programs(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_CACHE_BYTES", 25)
    for age in range(4):
        (tmp_path / f"program-{age}").write_bytes(bytes(10))
        os.utime(tmp_path / f"program-{age}", (0, 1000 - age))
    devices._trim(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["program-0", "program-1"]
