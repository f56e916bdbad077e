"""The rules that `server_faults.GUARDS` names. Each edits a draft, or refuses it."""
