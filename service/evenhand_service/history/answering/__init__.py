"""How the history process answers readers: what it computes, when, and from which snapshot."""
