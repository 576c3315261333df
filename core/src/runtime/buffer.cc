#include "runtime/buffer.h"

namespace tenon {
namespace {

[[noreturn]] void FailDeleted() {
  Fail(Code::kInvalidArgument, "Buffer has been deleted or donated.");
}

}  // namespace

ReadHold Buffer::Read() const {
  const std::scoped_lock lock(mutex_);
  if (deleted_) FailDeleted();
  return ReadHold(storage_);
}

std::shared_ptr<Storage> Buffer::Surrender() {
  const std::scoped_lock lock(mutex_);
  if (deleted_ || external_references_ > 0) return nullptr;
  deleted_ = true;
  return std::move(storage_);
}

bool Buffer::Donate() {
  const std::shared_ptr<Storage> storage = Surrender();
  return storage != nullptr && !storage->is_borrowed() && storage->readers() == 1;
}

void Buffer::Delete() {
  std::shared_ptr<Storage> last;  // freed outside the lock, since that may call its owner
  const std::scoped_lock lock(mutex_);
  deleted_ = true;
  if (external_references_ == 0) last.swap(storage_);
}

bool Buffer::IsDeleted() const {
  const std::scoped_lock lock(mutex_);
  return deleted_;
}

bool Buffer::HasReaders() const {
  const std::scoped_lock lock(mutex_);
  return storage_ != nullptr && storage_->readers() > 0;
}

bool Buffer::IsExposed() const {
  std::unique_lock lock(mutex_);
  if (deleted_ || (external_references_ == 0 && !storage_->is_borrowed())) return false;
  lock.unlock();
  return ready_ == nullptr || (ready_->IsComplete() && !ready_->Wait());
}

void Buffer::AddExternalReference() {
  const std::scoped_lock lock(mutex_);
  if (deleted_) FailDeleted();
  ++external_references_;
}

void Buffer::DropExternalReference() {
  std::shared_ptr<Storage> last;
  const std::scoped_lock lock(mutex_);
  if (external_references_ == 0) {
    Fail(Code::kInvalidArgument, "The buffer has no external reference to drop.");
  }
  if (--external_references_ == 0 && deleted_) last.swap(storage_);
}

std::byte* Buffer::Address() const {
  const std::scoped_lock lock(mutex_);
  if (storage_ == nullptr) FailDeleted();
  device_.Materialize(*storage_);
  storage_->MarkExposed();
  return storage_->data();
}

}  // namespace tenon
