"""`dist-pref estimate`: a run's memory and time, calculated without weights or a GPU."""
