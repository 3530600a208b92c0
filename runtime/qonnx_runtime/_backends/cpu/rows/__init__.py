"""Matrix products, and the float steps on rows between them."""
