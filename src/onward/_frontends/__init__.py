"""Each turns somebody's work into requests for a job."""
