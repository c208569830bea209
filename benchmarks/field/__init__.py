"""What the audit, drift, shadows and canaries catch on live calls, how soon, and at what cost."""
