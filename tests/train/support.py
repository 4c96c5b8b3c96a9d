"""A run's loggers, called together as a trainer calls them."""

import contextlib

from maxqwen.config.schema import LogConfig
from maxqwen.train.loggers import open_loggers


class AllLoggers(list):
    def __call__(self, step, metrics):
        for logger in self:
            logger(step, metrics)

    def episodes(self, step, tag, records):
        for logger in self:
            logger.episodes(step, tag, records)

    def flush(self):
        for logger in self:
            logger.flush()


@contextlib.contextmanager
def logging_to(folder, to="tensorboard", settings=None, *, total_steps=9, resume_step=None):
    with open_loggers(
        folder, LogConfig(to=to), settings or {}, total_steps=total_steps, resume_step=resume_step
    ) as all:
        yield AllLoggers(all)
