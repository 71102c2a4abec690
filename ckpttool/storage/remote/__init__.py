"""Object stores, the Hub and web servers. Nothing here is imported until a URL is given."""
