"""Users' own networks, searchable wherever they hold a `Choice`."""
