"""The session store, which persists chat histories and stored responses."""
