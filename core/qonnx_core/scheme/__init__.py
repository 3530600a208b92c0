"""What a quantizer computes, as plain numbers."""
