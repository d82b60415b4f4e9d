"""From a file as someone saved it to the records that every fit shares."""
