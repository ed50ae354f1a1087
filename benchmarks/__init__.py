"""xla_coll beside its peers, judged against its targets. See README.md."""
