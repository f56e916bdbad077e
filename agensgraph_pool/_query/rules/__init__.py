"""The rules that `server_faults.FAULTS` names. Each edits a draft, or refuses it."""
