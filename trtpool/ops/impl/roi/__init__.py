"""Code that the ROI operators share."""
