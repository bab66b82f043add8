"""Search and question answering over a person's own documents."""
