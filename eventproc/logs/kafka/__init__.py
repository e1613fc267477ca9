"""Kafka, spoken through aiokafka's protocol classes and record codecs.

Those are internal to aiokafka, so only this package imports them, and setup.cfg bounds the version. Its
consumer and producer are not used: the consumer is slow and can skip records, and the producer creates
mistyped topics and can neither give up nor be stopped while its broker is away.
"""
