"""TileLang's home for facts about the machine; see `tilegen.carver.arch.driver`."""
