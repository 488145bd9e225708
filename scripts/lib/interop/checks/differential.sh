# Replies, data and replicas match Redis's.
# needs: nothing
differential --count 100000
