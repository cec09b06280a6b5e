"""What runs at a site: serving drivers, the policy and its guard, auditing, and client state."""
