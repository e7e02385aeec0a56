"""The fault suite: break real processes under load, then compare every count with what the clients saw."""
