"""What the checks and the scripts share: servers, tiny models, sample requests and recordings."""
