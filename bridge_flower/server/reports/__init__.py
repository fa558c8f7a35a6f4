"""What clients report beside their arrays: metrics, text, bytes and flags."""
