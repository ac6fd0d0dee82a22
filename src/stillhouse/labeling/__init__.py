"""Active learning and label cleaning: rank the images to review, and serve the page that labels them."""
