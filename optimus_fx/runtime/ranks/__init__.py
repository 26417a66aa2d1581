"""How ranks find each other, talk, agree and fail together."""
