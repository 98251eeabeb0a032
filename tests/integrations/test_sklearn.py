import pickle

import numpy as np
import pytest

import llamacy

from support import assert_same_bits

pytest.importorskip("sklearn")
pd = pytest.importorskip("pandas")


def test_in_a_pipeline_over_a_table(bert_path):
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import Pipeline

    from llamacy.integrations.sklearn import Embedder

    table = pd.DataFrame({"text": ["aaaaaaa", "zzzzzzz", "aaaaaab", "zzzzzzy"] * 2})
    for model, column in ((bert_path, "text"), (llamacy.Model(bert_path), ["text"])):
        steps = [
            ("text", make_column_transformer((Embedder(model), column))),
            ("fit", LogisticRegression(C=99)),
        ]
        search = GridSearchCV(Pipeline(steps), {"text__embedder__normalize": [True, False]}, cv=2)
        assert search.fit(table, [0, 1] * 4).best_score_ == 1
        assert pickle.loads(pickle.dumps(search)).predict(table).tolist() == [0, 1] * 4

    embedder = Embedder(bert_path).set_output(transform="pandas")
    frame = embedder.fit_transform(table.text)
    assert_same_bits(
        np.array(frame, order="C"), llamacy.embed(llamacy.Model(bert_path), table.text)
    )
    assert (frame.columns[-1], len(pickle.dumps(embedder)) < 999) == ("embedding23", True)
