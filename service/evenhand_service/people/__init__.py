"""Who is asking, what they may do, and the audit log of what they did."""
