"""The model that a tokenizer serves, and what it can be asked."""

from dataclasses import dataclass

from triptych.core.errors import NotFound, invalid
from triptych.tokenizer.chat.pictures import Pictures
from triptych.tokenizer.chat.prompts import Chat
from triptych.tokenizer.chat.questions import Questions
from triptych.tokenizer.speech.transcriber import Transcriber
from triptych.tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class ServedModel:
    names: tuple[str, ...]
    revision: str
    vocab_size: int
    context_length: int
    vocabulary: Vocabulary
    questions: Questions | None
    speech: Transcriber | None

    @property
    def chat(self) -> Chat | None:
        return self.questions.chat if self.questions else None

    def require_name(self, name: str) -> None:
        if name and name not in self.names:
            raise NotFound(
                f"the model {name[:100]!r} is not served here; this port serves {self.names[0]}", "model"
            )

    def require_questions(self) -> Questions:
        if not self.questions:
            raise invalid("model", f"{self.names[0]} transcribes speech, and takes no text")
        return self.questions

    def require_chat(self) -> Chat:
        return self.require_questions().chat

    def require_pictures(self) -> Pictures:
        if not self.chat or not self.chat.pictures:
            raise invalid("model", f"{self.names[0]} does not take pictures")
        return self.chat.pictures

    def require_speech(self) -> Transcriber:
        if not self.speech:
            raise invalid("model", f"{self.names[0]} does not take audio")
        return self.speech
