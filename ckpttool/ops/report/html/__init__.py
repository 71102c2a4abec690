"""One self-contained HTML page. Only `content` can be imported without the `report` extra."""
