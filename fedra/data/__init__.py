"""Values as Fedra holds them, and per-client data: in memory, from files, or held by workers."""
