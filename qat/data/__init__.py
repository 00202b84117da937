"""Read users' data, as they have it, into stores on disk that any row can be drawn from."""
