"""The float steps between integer layers: their forms, their layout, and one pass for many."""
