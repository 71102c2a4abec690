"""`prune`: decide what stays, check it, and only then delete the rest."""
