"""What runs outside the ranks: the `pitstop` command."""
