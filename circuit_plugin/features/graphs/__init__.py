"""Attribution graphs: one prompt, from its tokens through neurons or transcoder features to its logits."""
