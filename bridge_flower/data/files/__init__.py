"""A user's file or folder as a data set: read alone, read by a schema, or summed up in one."""
