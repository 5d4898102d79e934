"""What is kept on disk: the state folder, the admin token, the journal and incidents."""
