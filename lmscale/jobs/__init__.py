"""What a user can run. Configs become typed settings here and go no deeper."""
